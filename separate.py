from sepkit.cli.separate import main

if __name__ == "__main__":
    main()

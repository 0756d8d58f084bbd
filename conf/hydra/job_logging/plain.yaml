version: 1
formatters:
  plain: {format: "%(message)s"}
  dated: {format: "%(asctime)s %(levelname)s %(message)s"}
handlers:
  console: {class: logging.StreamHandler, formatter: plain, level: INFO, stream: "ext://sys.stdout"}
  file: {class: logging.FileHandler, formatter: dated, encoding: utf-8, errors: replace, filename: "${hydra.runtime.output_dir}/${hydra.job.name}.log"}
loggers:
  sepkit: {level: DEBUG, handlers: [console, file], propagate: false}
root: {level: WARNING, handlers: [console, file]}
disable_existing_loggers: false

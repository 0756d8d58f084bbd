"""What people look at: scores, TensorBoard and the HTML pages."""

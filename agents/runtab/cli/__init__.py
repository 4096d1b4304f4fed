"""The commands that query and configure a tracker over HTTP. Each command's module has `main(arguments)`."""

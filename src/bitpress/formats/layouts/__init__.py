"""One module for each format, named after it, with one subclass of `Format`. Being here is what makes it known."""

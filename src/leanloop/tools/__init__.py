"""Every verb but `train`. Only the command line imports these, so a fork can delete them."""

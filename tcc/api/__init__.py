"""The public functions of `tcc`, which the commands call. They print only if `progress` is set."""

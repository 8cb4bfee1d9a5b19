"""One module for each kind of rule. A subclass of `Rule` here that declares `kind` is found by itself."""

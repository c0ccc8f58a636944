"""Makes launch scripts that were written for SGLang work here.

`tables.py` lists its flags and variables as data. `translate.py` rewrites a command line by those before it is parsed,
`values.py` resolves the values that depend on other flags, and `environment.py` applies the variables.
"""

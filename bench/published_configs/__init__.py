"""Which published configs pdserve accepts, and whether it then answers as transformers does."""

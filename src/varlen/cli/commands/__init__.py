"""One module a command. They import torch and the like only when they run."""

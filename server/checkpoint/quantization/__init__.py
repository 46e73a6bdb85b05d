"""How a checkpoint says that it is quantised, in the spelling of each tool that writes one."""

"""Apple's C interfaces, several of them private. They are called only in child processes, which may crash."""

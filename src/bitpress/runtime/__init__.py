"""What any command needs of the machine and the terminal: devices, the heap and progress."""

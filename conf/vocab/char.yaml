# Every character of the training text.
kind: char
size: null

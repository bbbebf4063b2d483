# Chinese characters, pieces for other words, and bytes for all else.
kind: char_bpe
size: 2000

kind: bpe
size: 500

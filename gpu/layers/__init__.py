"""The parts that families share.

A part has a spec, which holds its sizes and options, and a class that loads its weights and runs it. As it loads, a
part takes this rank's share of each matrix. Tensors within a part have the names that transformers gives them.
"""

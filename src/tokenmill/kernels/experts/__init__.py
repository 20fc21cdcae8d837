"""A mixture of experts: route tokens, group them by slot, multiply each group, and combine.

A token and one of its choices are a pair, numbered `token * choices + choice`. Results have a row
for each pair, so sorting moves numbers and no activations.
"""

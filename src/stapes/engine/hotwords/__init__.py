"""Boosting hotwords: their trie, and the search that every kind of model shares."""

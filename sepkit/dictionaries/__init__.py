"""Dictionaries: fixed ones, learners, and the reduction of a library to its useful atoms."""

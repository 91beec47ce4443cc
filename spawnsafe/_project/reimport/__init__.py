"""Keeps an import that a child repeats from undoing what the parent has done since its own.

Under fork the project's top-level code would not run again at all. patching.py replaces the functions that have
effects, for as long as the import lasts. Each other file has the replacements for one kind of effect.
"""

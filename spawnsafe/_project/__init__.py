"""Whose code is this, and what does a child get by importing it?"""

"""Optimizer rules, one in each module. optimizer.py lists them and states what they must preserve."""

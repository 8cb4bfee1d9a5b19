"""The queries behind alerts. Times and lengths of time are in milliseconds, counted from the epoch.

Those that kinds of rule import load no driver, so that any install can check a rules file.
"""

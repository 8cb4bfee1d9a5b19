"""Scheduled reports: a query's result or the weekly summary, sent once to each of its receivers."""

"""Trains and evaluates a DLRM on click logs, with its embedding tables in recore."""

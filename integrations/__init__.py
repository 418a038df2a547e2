"""The ways in and out of Weft. Importing this package imports no framework."""

"""The release number, in a module that packaging can read without importing the rest."""

VERSION = "0.2.0"

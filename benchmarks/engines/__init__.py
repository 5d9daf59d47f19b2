"""How to install and launch each engine that is compared."""

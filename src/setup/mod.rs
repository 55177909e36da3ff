//! Setting up from the environment.

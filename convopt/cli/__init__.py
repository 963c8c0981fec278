"""The command line. Commands import the compiler late, so that help is instant."""

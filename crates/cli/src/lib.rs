//! The allfold command.

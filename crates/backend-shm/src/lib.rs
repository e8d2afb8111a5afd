//! The shared-memory back end of allfold.

//! The TCP back end of allfold.

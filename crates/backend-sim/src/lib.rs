//! A seeded discrete-event fabric for allfold.

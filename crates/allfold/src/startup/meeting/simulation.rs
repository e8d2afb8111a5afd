//! Start-ups in virtual time.

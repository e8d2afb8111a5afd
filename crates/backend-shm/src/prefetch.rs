//! Hints that start cache lines moving between cores before they are needed.

const LINE_BYTES: usize = 64;

/// Fetches the lines of `len` bytes from `start`, which begins a line.
#[inline]
pub fn to_read(start: *const u8, len: usize) {
    for _line in lines(start, len) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint, harmless at any address.
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }
}

/// Takes those lines from other cores, so that a store to them need not wait.
#[inline]
pub fn to_write(start: *const u8, len: usize) {
    for _line in lines(start, len) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint, harmless at any address. CPUs that lack this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }
}

#[inline]
fn lines(start: *const u8, len: usize) -> impl Iterator<Item = *const u8> {
    (0..len.div_ceil(LINE_BYTES)).map(move |line| start.wrapping_add(line * LINE_BYTES))
}

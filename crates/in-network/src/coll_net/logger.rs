//! Stands in for NCCL's logger, so that a plugin's own words explain its failures.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong};

use allfold_nccl_abi::{LOG_INFO, LOG_WARN, Logger};

const LONGEST_MESSAGE: usize = 1024;
const ARGUMENTS: usize = 8;

unsafe extern "C" {
    fn snprintf(to: *mut c_char, room: usize, format: *const c_char, ...) -> c_int;
}

thread_local! {
    static WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

/// Takes what the plugin has last warned of on this thread.
pub fn last_warning() -> Option<String> {
    WARNING.take()
}

pub fn logger() -> Option<Logger> {
    // SAFETY: stable Rust cannot define a variadic function. On Linux, integers and pointers are
    // passed to one as to any other, and `log` uses only as many as its format names.
    Some(unsafe { std::mem::transmute::<*const (), Logger>(log as *const ()) })
}

unsafe extern "C" fn log(
    level: c_int,
    _subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
) {
    if !matches!(level, LOG_WARN | LOG_INFO) || format.is_null() {
        return;
    }
    let mut room = [0u8; LONGEST_MESSAGE];
    // SAFETY: the plugin passes a C string and its arguments, and all that it names are passed on.
    // A float comes out as some other number.
    let message = unsafe {
        let text = CStr::from_ptr(format);
        if text.to_bytes().iter().filter(|byte| b"%*".contains(byte)).count() > ARGUMENTS {
            text
        } else {
            snprintf(room.as_mut_ptr().cast(), room.len(), format, a, b, c, d, e, f, g, h);
            CStr::from_bytes_until_nul(&room).unwrap_or_default()
        }
    };
    let message = message.to_string_lossy();
    tracing::info!(target: "allfold", "the CollNet plugin says: {}", message.trim_end());
    if level == LOG_WARN {
        // This thread may be ending.
        _ = WARNING.try_with(|warning| warning.set(Some(message.trim_end().to_owned())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_formatted_unless_it_has_too_many_arguments() {
        let (logger, file, word) = (logger().unwrap(), c"".as_ptr(), c"trees".as_ptr());
        // SAFETY: the arguments are those of each format.
        unsafe {
            let format = c"%s: %d %d %d %d %lu %x %s\n".as_ptr();
            logger(LOG_WARN, 0, file, 0, format, word, -1, 2, 3, 4, u64::MAX, 255, word);
            assert_eq!(last_warning().unwrap(), format!("trees: -1 2 3 4 {} ff trees", u64::MAX));
            logger(
                LOG_WARN,
                0,
                file,
                0,
                c"%d%d%d%d%d%d%d%d%s".as_ptr(),
                1,
                2,
                3,
                4,
                5,
                6,
                7,
                8,
                word,
            );
            assert_eq!(last_warning().unwrap(), "%d%d%d%d%d%d%d%d%s");
        }
    }
}

//! What the fuzzer needs of this crate's insides.

use crate::inbox::{Inbox, Oversized};
use crate::pool::Pool;
use crate::{MAX_PAYLOAD, frame};

/// Cuts `stream` into frames, and panics unless they are the ones that it holds.
///
/// Each of `reads` is how many bytes arrive next, and the length that the reader then expects.
pub fn read_frames(stream: &[u8], reads: &[(u16, u32)]) {
    let (mut inbox, mut pool) = (Inbox::default(), Pool::default());
    let (mut unread, mut unframed, mut reads) = (stream, stream, reads.iter());
    loop {
        let &(arrived, expected_len) = reads.next().unwrap_or(&(u16::MAX, 0));
        let read = |into: &mut [u8]| {
            assert!(!into.is_empty());
            let count = into.len().min(unread.len()).min(arrived.into());
            into[..count].copy_from_slice(unread.split_off(..count).unwrap());
            count
        };
        let wire_header = frame::decode(unframed);
        match inbox.peek(expected_len as usize, &mut pool, read) {
            Ok(None) if !unread.is_empty() => {}
            Ok(Some(lent)) => {
                assert_eq!(wire_header, Some((lent.header, lent.len)));
                // SAFETY: the inbox lends the payload until the release below.
                let payload =
                    unsafe { std::slice::from_raw_parts(lent.payload.as_ptr(), lent.len) };
                assert_eq!(payload, &unframed[frame::HEADER_LEN..][..lent.len]);
                unframed = &unframed[frame::wire_len(lent.len)..];
                inbox.release(&mut pool);
            }
            Err(Oversized(len)) => {
                return assert!(len > MAX_PAYLOAD && wire_header.unwrap().1 == len);
            }
            Ok(None) => {
                return assert!(
                    wire_header.is_none_or(|(_, len)| frame::wire_len(len) > unframed.len())
                );
            }
        }
    }
}

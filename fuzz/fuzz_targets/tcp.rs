//! The TCP handshake, and the stream of frames that follows it.
#![no_main]

use allfold_backend_tcp::fuzzing::read_frames;
use allfold_backend_tcp::handshake::{Handshake, Member, Purpose, Terms};
use allfold_transport_core::{JobKey, Peer};

#[global_allocator]
static ALLOCATOR: allfold_fuzz::Frugal = allfold_fuzz::Frugal;

#[derive(Debug, arbitrary::Arbitrary)]
enum Input<'a> {
    Stranger {
        pieces: Vec<&'a [u8]>,
    },
    /// A true handshake, in which these bytes are flipped on the wire.
    Altered {
        flips: Vec<(u8, u8)>,
    },
    /// Each piece of the stream is followed by zeros, so that a short input holds long frames.
    Frames {
        pieces: Vec<(&'a [u8], u16)>,
        reads: Vec<(u16, u32)>,
    },
}

const TERMS: Terms =
    Terms { purpose: Purpose::Lifeline, serial: 1, is_shunning: true, dialler_port: 40_000 };

fn sides() -> [Handshake; 2] {
    let member = |rank| Member { me: Peer(rank), size: 2, key: JobKey([7; 32]) };
    [Handshake::dial(member(0), Peer(1), TERMS, [1; 32]), Handshake::listen(member(1), [2; 32])]
}

fn alter_handshake(flips: &[(u8, u8)]) {
    let (mut sides, mut position, mut is_altered) = (sides(), 0, false);
    for step in 0..4 {
        if step == 3 {
            sides[1].give_verdict(Some(TERMS));
        }
        for byte in std::mem::take(sides[step % 2].output()) {
            let flip = flips.iter().find(|flip| flip.0 == position).map_or(0, |flip| flip.1);
            (position, is_altered) = (position + 1, is_altered || flip != 0);
            let _ = sides[1 - step % 2].receive(&[byte ^ flip]);
        }
    }
    assert_eq!(sides[0].peer().is_none(), is_altered);
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Stranger { pieces } => {
        for mut side in sides() {
            pieces.iter().for_each(|piece| _ = side.receive(piece));
            assert_eq!(side.peer(), None);
        }
    }
    Input::Altered { flips } => alter_handshake(&flips),
    Input::Frames { pieces, reads } => {
        let mut stream = Vec::new();
        for (piece, zeros) in pieces.into_iter().take(8) {
            stream.extend(piece);
            stream.resize(stream.len() + usize::from(zeros), 0);
        }
        read_frames(&stream, &reads);
    }
});

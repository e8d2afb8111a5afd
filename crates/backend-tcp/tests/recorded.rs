//! The handshakes in `tests/fixtures` are repeated to the byte, or refused by their version.

use allfold_backend_tcp::handshake::{Handshake, Hello, Member, Purpose, Terms};
use allfold_transport_core::{JobKey, Peer, WIRE_VERSION};

const DIALLER: Peer = Peer(1);
const LISTENER: Peer = Peer(2);
const ASKED: Terms =
    Terms { purpose: Purpose::Data, serial: 1, is_shunning: false, dialler_port: 40_000 };
const GIVEN: Terms = Terms { serial: 0, ..ASKED };

fn recording(version: u32, name: &str) -> Vec<u8> {
    let crate_folder = env!("CARGO_MANIFEST_DIR");
    let path = format!("{crate_folder}/../../tests/fixtures/wire/v{version}/tcp-{name}.bin");
    std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Each side with its recorded key and nonce, then its name and that of the other.
fn sides() -> [(Handshake, &'static str, &'static str); 2] {
    let key = JobKey(recording(WIRE_VERSION, "key").try_into().unwrap());
    let member = |me| Member { me, size: 3, key };
    let nonce = |name| Hello::decode(&recording(WIRE_VERSION, name)).unwrap().unwrap().nonce;
    [
        (
            Handshake::dial(member(DIALLER), LISTENER, ASKED, nonce("dialler")),
            "dialler",
            "listener",
        ),
        (Handshake::listen(member(LISTENER), nonce("listener")), "listener", "dialler"),
    ]
}

#[test]
fn each_side_answers_the_other_as_recorded() {
    for (mut side, own, other) in sides() {
        recording(WIRE_VERSION, other).chunks(1).try_for_each(|byte| side.receive(byte)).unwrap();
        assert_eq!(
            side.peer(),
            Some(if own == "dialler" { (LISTENER, GIVEN) } else { (DIALLER, ASKED) })
        );
        if own == "listener" {
            side.give_verdict(Some(GIVEN));
        }
        assert_eq!(*side.output(), recording(WIRE_VERSION, own));
    }
}

#[test]
fn each_side_names_another_version_and_tells_its_own() {
    for version in (1..=WIRE_VERSION + 1).filter(|&version| version != WIRE_VERSION) {
        for (mut side, _, other) in sides() {
            let mut heard = recording(version.min(WIRE_VERSION), other);
            heard[8..12].copy_from_slice(&version.to_le_bytes());
            let refusal = side.receive(&heard).unwrap_err().to_string();
            assert!(refusal.contains(&format!("speaks wire version {version} ")), "{refusal}");
            let told = [&b"allfoldT"[..], &WIRE_VERSION.to_le_bytes()].concat();
            assert!(side.output().starts_with(&told));
        }
    }
}

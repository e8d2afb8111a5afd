//! The replies of a launcher that speaks PMI-1.
#![no_main]

use allfold::fuzzing::speak_pmi;

#[global_allocator]
static ALLOCATOR: allfold_fuzz::Frugal = allfold_fuzz::Frugal;

#[derive(Debug, arbitrary::Arbitrary)]
struct Input<'a> {
    id: Option<usize>,
    broadcasts: Vec<Broadcast<'a>>,
    /// Changes to the lines that a true launcher would say, by their number.
    edits: Vec<(u8, Edit<'a>)>,
}

#[derive(Debug, arbitrary::Arbitrary)]
struct Broadcast<'a> {
    own: Option<&'a [u8]>,
    /// What the launcher says was stored, if not that.
    stored: Option<&'a [u8]>,
}

#[derive(Debug, arbitrary::Arbitrary)]
enum Edit<'a> {
    Drop,
    Swap(u8),
    Replace(&'a [u8]),
    Insert { at: u8, bytes: &'a [u8] },
    Pad { at: u8, len: u16 },
    Fail(i8),
}

fn true_lines(input: &Input<'_>) -> Vec<Vec<u8>> {
    let mut lines = Vec::new();
    let mut say = |line: &str| lines.push(format!("cmd={line}").into_bytes());
    if input.id.is_some() {
        ["initack", "set size=2", "set rank=1", "set debug=0"].into_iter().for_each(&mut say);
    }
    say("response_to_init pmi_version=1 pmi_subversion=1 rc=0");
    for Broadcast { own, stored } in &input.broadcasts {
        say("my_kvsname kvsname=kvs_1_0");
        own.inspect(|_| say("put_result rc=0 msg=success"));
        say("barrier_out");
        let stored = stored.or(*own).unwrap_or_default();
        let digits: String = stored.iter().map(|byte| format!("{byte:02x}")).collect();
        say(&format!("get_result rc=0 msg=success value={digits}"));
    }
    lines
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let mut lines = true_lines(&input);
    for (number, edit) in input.edits.iter().take(16) {
        let Some(number) = usize::from(*number).checked_rem(lines.len()) else { break };
        let (count, line) = (lines.len(), &mut lines[number]);
        let mut insert = |at: u8, bytes: &[u8]| {
            let at = line.len().min(at.into());
            line.splice(at..at, bytes.iter().copied());
        };
        match *edit {
            Edit::Drop => _ = lines.remove(number),
            Edit::Swap(other) => lines.swap(number, usize::from(other) % count),
            Edit::Replace(bytes) => *line = bytes.to_vec(),
            Edit::Insert { at, bytes } => insert(at, bytes),
            Edit::Pad { at, len } => insert(at, &vec![b'0'; usize::from(len) % 8192]),
            Edit::Fail(code) => insert(0, format!("rc={code} ").as_bytes()),
        }
    }
    lines.push(Vec::new());
    let values: Vec<_> = input.broadcasts.iter().map(|broadcast| broadcast.own).collect();
    speak_pmi(&lines.join(&b'\n'), input.id, &values);
});

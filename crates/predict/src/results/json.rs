//! The objects of `allfold bench --json`: on lines of their own, or in an array.

use allfold_transport_core::Result;
use serde::Deserialize;
use serde_json::{Deserializer, Value};

use super::source::{Entry, Shape, Source};
use super::text::pattern;

pattern!(KEY, r#""(time_us|busbw|op)"\s*:"#);
pattern!(OBJECT, r#"\{\s*("|\z)"#);

#[derive(Deserialize)]
struct Object {
    op: Option<String>,
    algorithm: Option<String>,
    backend: Option<String>,
    nodes: Option<usize>,
    ranks: Option<usize>,
    ranks_per_node: Option<usize>,
    bytes: u64,
    time_us: f64,
}

pub fn recognizes(text: &str) -> bool {
    KEY.is_match(text)
}

/// Whatever lies between the objects is skipped, such as a launcher's lines.
pub fn read(text: &str, source: &mut Source<'_>) -> Result<()> {
    let (mut line, mut counted, mut next) = (1, 0, 0);
    while let Some(found) = OBJECT.find_at(text, next) {
        let start = found.start();
        line += text[counted..start].matches('\n').count();
        (counted, next) = (start, found.end());
        let mut values = Deserializer::from_str(&text[start..]).into_iter::<Value>();
        match values.next() {
            Some(Ok(value)) if ["op", "time_us"].iter().any(|key| value.get(key).is_some()) => {
                next = start + values.byte_offset();
                let object =
                    Object::deserialize(value).map_err(|cause| source.error(line, cause))?;
                add(object, line, source)?;
            }
            Some(Err(_)) => source.warn(line, "left out an object that is cut off or is not JSON"),
            _ => {}
        }
    }
    Ok(())
}

fn add(object: Object, line: usize, source: &mut Source<'_>) -> Result<()> {
    let Object { ranks, ranks_per_node, bytes, .. } = object;
    let nodes = object.nodes.or((object.backend.as_deref() == Some("shm")).then_some(1));
    source.add(Entry {
        line,
        operation: source.operation(line, object.op.as_deref())?,
        algorithm: object.algorithm.as_deref(),
        shape: Shape { nodes, ranks, ranks_per_node },
        bytes,
        seconds: object.time_us / 1e6,
    })
}

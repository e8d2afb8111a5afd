//! Python's keywords as options.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allfold::gpu::GpuOptions;
use allfold::{FileStore, Offload, Options, Store, async_trait};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyString};

use crate::error::{OrRaise, invalid};
use crate::{exit, interrupt};

/// No option allows more. A longer text is refused before it is copied.
const MAX_TEXT_LEN: usize = 1 << 16;

/// Each takes the keywords of those before it, too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Scope {
    Group,
    Links,
    Job,
}

const KEYWORDS: [(Scope, &str); 3] = [
    (Scope::Group, "name, timeout, algorithm, wide, reproducible, strict, offload"),
    (
        Scope::Links,
        "backend, interface, log, aggregator, aggregator_token, collnet_plugin, verbs_ports, verbs_gid, verbs_mtu, ucx_library",
    ),
    (Scope::Job, "rank, size, address, store, token, job_id, attempt, newcomer"),
];
const GPU_KEYWORDS: &str =
    "peer_memory, shared_launch, gpu_direct, slot_bytes, error_grace, max_blocks";

pub fn parse(keywords: &Bound<'_, PyDict>, scope: Scope) -> PyResult<Options> {
    let known = || KEYWORDS.iter().filter(|(it, _)| *it <= scope).map(|(_, names)| *names);
    let mut options = Options::default().while_waiting(interrupt::while_waiting);
    let (mut rank, mut size) = (None, None);
    for (key, value) in keywords {
        let key = key.cast::<PyString>()?.to_str()?;
        if !known().flat_map(|names| names.split(", ")).any(|name| name == key) {
            return Err(unknown(key, &known().collect::<Vec<_>>().join(", ")));
        }
        let mut set = |options| match key {
            _ if value.is_none() => Ok(options),
            "rank" => value.extract().map(|it| rank = Some(it)).map(|()| options),
            "size" => value.extract().map(|it| size = Some(it)).map(|()| options),
            _ => with(options, key, &value),
        };
        options = set(options).map_err(|cause| wrong(key, &cause, keywords.py()))?;
    }
    match (rank, size) {
        (Some(rank), Some(size)) => Ok(options.rank(rank, size)),
        (None, None) => Ok(options),
        _ => Err(invalid("give both rank and size, or neither")),
    }
}

fn with(options: Options, key: &str, value: &Bound<'_, PyAny>) -> PyResult<Options> {
    let is_text = value.is_instance_of::<PyString>()
        || value.is_instance_of::<PyBytes>()
        || value.is_instance_of::<PyByteArray>();
    if is_text && value.len()? > MAX_TEXT_LEN {
        return Err(invalid(format_args!("a length of {} is too long", value.len()?)));
    }
    let text = || value.extract::<String>();
    let secret = || text().map(String::into_bytes).or_else(|_| bytes(value));
    Ok(match key {
        "name" => options.name(text()?),
        "timeout" => options.timeout(duration("it", value.extract()?)?),
        "algorithm" if text()? == "auto" => options.automatic_algorithm(),
        "algorithm" => options.algorithm(text()?.parse().or_raise()?),
        "wide" => options.wide(value.extract()?),
        "reproducible" => options.reproducible(value.extract()?),
        "strict" => options.strict(value.extract()?),
        "offload" => options.offload(match &*text()? {
            "off" => Offload::Off,
            "preferred" => Offload::Preferred,
            "required" => Offload::Required,
            _ => return Err(invalid("use off, preferred or required")),
        }),
        "backend" => options.backend(text()?.parse().or_raise()?),
        "interface" => options.interface(text()?),
        "log" => options.log(text()?.parse().or_raise()?),
        "aggregator" => options.aggregator(text()?),
        "aggregator_token" => options.aggregator_token(secret()?),
        "collnet_plugin" => options.collnet_plugin(value.extract::<PathBuf>()?),
        "verbs_ports" => options.verbs_ports(text()?),
        "verbs_gid" => options.verbs_gid(value.extract()?),
        "verbs_mtu" => options.verbs_mtu(value.extract()?),
        "ucx_library" => options.ucx_library(value.extract::<PathBuf>()?),
        "address" => options.address(text()?),
        "store" => match value.extract::<PathBuf>() {
            Ok(folder) => options.store(Arc::new(FileStore::new(folder))),
            Err(_) => options.store(Arc::new(PythonStore(value.clone().unbind()))),
        },
        "token" => options.token(secret()?),
        "job_id" => options.job_id(text()?),
        "attempt" => options.attempt(value.extract()?),
        "newcomer" => options.newcomer(value.extract()?),
        _ => unreachable!("every keyword has its arm"),
    })
}

pub fn parse_gpu(keywords: &Bound<'_, PyDict>) -> PyResult<GpuOptions> {
    keywords.iter().try_fold(GpuOptions::default(), |options, (key, value)| {
        let key = key.cast::<PyString>()?.to_str()?;
        let set: fn(GpuOptions, &Bound<'_, PyAny>) -> PyResult<GpuOptions> = match key {
            "peer_memory" => |options, value| Ok(options.peer_memory(value.extract()?)),
            "shared_launch" => |options, value| Ok(options.shared_launch(value.extract()?)),
            "gpu_direct" => |options, value| Ok(options.gpu_direct(value.extract()?)),
            "slot_bytes" => |options, value| Ok(options.slot_bytes(value.extract()?)),
            "max_blocks" => |options, value| Ok(options.max_blocks(value.extract()?)),
            "error_grace" => {
                |options, value| Ok(options.error_grace(duration("it", value.extract()?)?))
            }
            _ => return Err(unknown(key, GPU_KEYWORDS)),
        };
        if value.is_none() {
            return Ok(options);
        }
        set(options, &value).map_err(|cause| wrong(key, &cause, keywords.py()))
    })
}

/// Extracting a `Vec` would take any sequence, and reserve whatever length it claims.
fn bytes(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    Ok(value.extract::<PyBackedBytes>()?.to_vec())
}

fn unknown(key: &str, known: &str) -> PyErr {
    invalid(format_args!("there is no option {key:?} here; use {known}"))
}

fn wrong(key: &str, cause: &PyErr, py: Python<'_>) -> PyErr {
    invalid(format_args!("the option {key} is wrong: {}", cause.value(py)))
}

/// Infinity is the longest.
pub fn duration(what: &str, seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(invalid(format_args!("{what} cannot be {seconds} seconds")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

struct PythonStore(Py<PyAny>);

impl PythonStore {
    fn ask<T>(&self, question: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        // Start-up leaves a slow call behind, which may then still run when Python exits.
        let answer = exit::outliving_python(|| {
            Python::try_attach(|py| question(self.0.bind(py)).map_err(|it| it.to_string()))
        });
        answer.unwrap_or_else(|| Err("Python is exiting".into())).map_err(io::Error::other)
    }
}

#[async_trait]
impl Store for PythonStore {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(|store| {
            let value = store.call_method1("get", (key,))?;
            (!value.is_none()).then(|| bytes(&value)).transpose()
        })
    }
}

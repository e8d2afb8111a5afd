//! Adding an aggregator to a transport, as the peer after the job's last rank.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use allfold_backend_tcp::{TcpEndpoint, TcpTransport};
use allfold_in_network::{CollNetPlugin, Log, local_link};
use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{Error, ErrorKind, JobKey, Peer, Result, Transport, WIRE_VERSION};
use bytemuck::{Pod, Zeroable};

use super::knock::{Answer, Greeting, MAGIC, Name, PATIENCE, Secret, WELCOME, WRONG_TOKEN};
use super::lookup::Lookup;
use crate::options::{Contact, Offloader};
use crate::router::Router;

/// Gives `transport` back, with a link to the aggregator unless there is an error too.
pub(crate) fn attach(
    transport: Box<dyn Transport>,
    offloader: &Offloader,
    lookup: &Lookup,
    (key, size, rank): (JobKey, usize, usize),
    local_rank: usize,
    warn: Log,
) -> Result<(Box<dyn Transport>, Option<Error>)> {
    let name = Name { job: key.prove(&[b"aggregated job"]), size: size as u32, rank: rank as u32 };
    match offloader {
        Offloader::Aggregator(contact) => attach_as(transport, contact, lookup, name),
        Offloader::Plugin(path) => {
            let link = local_link(
                Peer(name.size),
                Box::new(CollNetPlugin::new(path.clone(), local_rank)),
                warn,
            );
            let link = link.map_err(|error| {
                Error::new(ErrorKind::Unavailable, format!("cannot wait for a plugin: {error}"))
            })?;
            Ok((Box::new(Router::beside(transport, link, Peer(name.size))?), None))
        }
    }
}

pub(super) fn attach_as(
    transport: Box<dyn Transport>,
    contact: &Contact,
    lookup: &Lookup,
    name: Name,
) -> Result<(Box<dyn Transport>, Option<Error>)> {
    Ok(match connect(contact, lookup, name) {
        Ok(link) => (Box::new(Router::beside(transport, Box::new(link), Peer(name.size))?), None),
        Err(error) => {
            let message = format!("cannot use the aggregator at {:?}: {error}", contact.address);
            (transport, Some(Error::new(ErrorKind::Unavailable, message)))
        }
    })
}

fn connect(contact: &Contact, lookup: &Lookup, name: Name) -> io::Result<TcpTransport> {
    let mut last = io::Error::other("the name has no address");
    let dial =
        |address| TcpStream::connect_timeout(&address, PATIENCE).map_err(|it| last = it).ok();
    let mut door = lookup.addresses(&contact.address)?.into_iter().find_map(dial).ok_or(last)?;
    let at = door.peer_addr()?;

    let from_file = || lookup.token().map_err(io::Error::other);
    let (has_token, is_local) = (!contact.token.0.is_empty(), at.ip().to_canonical().is_loopback());
    let mut secret =
        Secret::new(&if has_token || is_local { contact.token.clone() } else { from_file()? });
    let mut answer = knock(&mut door, &secret, name)?;
    // One that listens on loopback and beyond it wants the file's token here too.
    if answer.verdict == WRONG_TOKEN && is_local && !has_token {
        secret = Secret::new(&from_file()?);
        door = TcpStream::connect_timeout(&at, PATIENCE)?;
        answer = knock(&mut door, &secret, name)?;
    }
    let address = match answer {
        Answer { verdict: WELCOME, port } => SocketAddr::new(at.ip(), port),
        Answer { verdict: WRONG_TOKEN, .. } => {
            return Err(io::Error::other(
                "it has another token; set the same ALLFOLD_AGGREGATOR_TOKEN for it and its jobs, \
                 or let all hosts have the same ~/.allfold-token",
            ));
        }
        Answer { .. } => {
            return Err(io::Error::other("it has no room for the job, or is its own ancestor"));
        }
    };

    let door = CloseOnFork::open(|| io::Result::Ok(door))?;
    let addresses = Box::new(move |_| {
        let _open_for_as_long_as_the_link = &door;
        vec![address]
    });
    let (own, size, key) = (Peer(name.rank), name.size as usize + 1, secret.link_key(&name));
    let endpoint = TcpEndpoint::bind(Ipv4Addr::LOCALHOST.into());
    endpoint.and_then(|it| it.into_transport(own, size, key, addresses)).map_err(io::Error::other)
}

fn knock(door: &mut TcpStream, secret: &Secret, name: Name) -> io::Result<Answer> {
    door.set_read_timeout(Some(PATIENCE))?;
    let greeting = read::<Greeting>(door)?;
    let version = u32::from_le_bytes(greeting.version);
    if greeting.magic != MAGIC {
        return Err(io::Error::other("something else listens there"));
    }
    if version != WIRE_VERSION {
        return Err(io::Error::other(format!(
            "it speaks wire version {version}, not {WIRE_VERSION}"
        )));
    }
    door.write_all(bytemuck::bytes_of(&secret.knock(&greeting, name)))?;
    read(door)
}

fn read<T: Pod>(door: &mut TcpStream) -> io::Result<T> {
    let mut value: T = Zeroable::zeroed();
    door.read_exact(bytemuck::bytes_of_mut(&mut value)).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            io::Error::other(format!("it has said nothing for {PATIENCE:?}"))
        }
        io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        _ => error,
    })?;
    Ok(value)
}

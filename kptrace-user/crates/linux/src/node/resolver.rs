//! Resolves a name as a C library would with given `hosts` and `resolv.conf` files, in this thread's network.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use model::text;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, rdata::RData};

const MAX_SERVERS: usize = 3;
const TRIES: u32 = 2;
const PATIENCE: Duration = Duration::from_millis(1500);

pub struct Resolver {
    hosts: String,
    config: resolv_conf::Config,
}

#[derive(Debug, PartialEq)]
pub struct Unresolved {
    /// In sentences.
    pub reason: String,
    /// Whether a server could not be reached, or did not answer.
    pub is_unanswered: bool,
}

enum Reply {
    /// None if the name does not exist, or has no address.
    Addresses(Vec<IpAddr>),
    /// The rest of a sentence about the server.
    Error(String),
}

impl Resolver {
    pub fn new(hosts: String, resolv_conf: &str) -> Self {
        Self { hosts, config: resolv_conf::Config::parse_with_errors(resolv_conf.as_bytes()).0 }
    }

    pub fn servers(&self) -> Vec<IpAddr> {
        self.config.get_nameservers_or_local().into_iter().take(MAX_SERVERS).map(Into::into).collect()
    }

    pub fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, Unresolved> {
        let listed = self.in_hosts(name);
        if !listed.is_empty() {
            return Ok(listed);
        }
        let mut servers = self.servers();
        let (candidates, mut errors) = (self.candidates(name), Vec::new());
        for candidate in &candidates {
            for server in servers.clone() {
                match ask(SocketAddr::new(server, model::dns::PORT), candidate) {
                    Ok(Reply::Addresses(none)) if none.is_empty() => break,
                    Ok(Reply::Addresses(found)) => return Ok(found),
                    Ok(Reply::Error(words)) => errors.push(format!("The DNS server {server} {words} for {candidate}.")),
                    Err(error) => {
                        errors.push(format!("The DNS server {server} {}.", unreachable(&error)));
                        servers.retain(|other| *other != server);
                    }
                }
            }
        }
        errors.truncate(MAX_SERVERS);
        let reason = match errors.is_empty() {
            true => format!(
                "The DNS server {} knows no address for {}.",
                text::list(servers.first()),
                text::list(candidates)
            ),
            false => errors.join(" "),
        };
        Err(Unresolved { reason, is_unanswered: servers != self.servers() })
    }

    fn in_hosts(&self, name: &str) -> Vec<IpAddr> {
        let address = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address = words.next()?.parse().ok()?;
            words.any(|word| word.eq_ignore_ascii_case(name)).then_some(address)
        };
        self.hosts.lines().filter_map(address).collect()
    }

    /// In the order in which they are asked for.
    fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.into()];
        }
        let domains = self.config.get_last_search_or_domain().map(|domain| domain.trim_matches('.'));
        let mut names: Vec<_> = domains.filter(|it| !it.is_empty()).map(|domain| format!("{name}.{domain}")).collect();
        let is_first = name.matches('.').count() >= self.config.ndots as usize;
        names.insert(if is_first { 0 } else { names.len() }, name.into());
        names
    }
}

fn unreachable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::TimedOut => format!("did not answer in {:?}", PATIENCE * TRIES),
        io::ErrorKind::ConnectionRefused => "refused the query: nothing listens there, or a rule rejects it".into(),
        kind => format!("cannot be reached: {kind}"),
    }
}

pub fn address_query(id: u16, name: &str) -> io::Result<Vec<u8>> {
    query(id, name, TYPE::A)
}

fn query(id: u16, name: &str, kind: TYPE) -> io::Result<Vec<u8>> {
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    query.build_bytes_vec().map_err(io::Error::other)
}

/// Asks for both families at once. An answer for one is enough once the other is late.
fn ask(server: SocketAddr, name: &str) -> io::Result<Reply> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    let first = RandomState::new().hash_one(name) as u16;
    let mut open = vec![(first, TYPE::A), (first.wrapping_add(1), TYPE::AAAA)];
    let (mut found, mut error, mut buffer) = (Vec::new(), None, [0; 4096]);
    for _ in 0..TRIES {
        for (id, kind) in &open {
            socket.send(&query(*id, name, *kind)?)?;
        }
        let deadline = Instant::now() + PATIENCE;
        while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|_| !open.is_empty()) {
            socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            let reply = match socket.recv(&mut buffer) {
                Ok(length) => Packet::parse(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            };
            let Some(reply) = reply.ok().filter(|reply| open.iter().any(|(id, _)| *id == reply.id())) else { continue };
            open.retain(|(id, _)| *id != reply.id());
            found.extend(reply.answers.iter().filter_map(|answer| match &answer.rdata {
                RData::A(record) => Some(IpAddr::from(Ipv4Addr::from_bits(record.address))),
                RData::AAAA(record) => Some(Ipv6Addr::from_bits(record.address).into()),
                _ => None,
            }));
            error = error.or(match reply.rcode() {
                RCODE::NoError if reply.has_flags(PacketFlag::TRUNCATION) => Some("had an answer too large for UDP"),
                RCODE::NoError | RCODE::NameError => None,
                RCODE::ServerFailure => Some("answered SERVFAIL"),
                RCODE::Refused => Some("answered REFUSED"),
                _ => Some("answered with an error"),
            });
        }
        match error {
            _ if !found.is_empty() => return Ok(Reply::Addresses(found)),
            Some(words) if open.is_empty() => return Ok(Reply::Error(words.into())),
            None if open.is_empty() => return Ok(Reply::Addresses(found)),
            _ => {}
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str =
        "search shop.svc.cluster.local svc.cluster.local\nnameserver 10.96.0.10\noptions ndots:5 unknown\n";

    #[test]
    fn the_search_list_is_used_by_the_number_of_dots() {
        let resolver = Resolver::new(String::new(), POD);
        let searched = ["db.shop.shop.svc.cluster.local", "db.shop.svc.cluster.local", "db.shop"];
        assert_eq!(resolver.candidates("db.shop"), searched);
        assert_eq!(resolver.candidates("a.b.c.d.e.f")[0], "a.b.c.d.e.f");
        assert_eq!(resolver.candidates("db.shop."), ["db.shop"]);
    }

    #[test]
    fn the_hosts_file_comes_first() {
        let resolver = Resolver::new("# 10.0.0.1 db\r\n10.0.0.2\tcache DB # old\r\n10.0.0.3 dbs\n".into(), POD);
        assert_eq!(resolver.resolve("db"), Ok(vec![[10, 0, 0, 2].into()]));
    }
}

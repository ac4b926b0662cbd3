//! The server that pods and local listeners run. It greets each client with its own name.

use std::{
    ffi::CString,
    io::Write,
    net::{Ipv6Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    thread,
    time::Duration,
};

use anyhow::Result;
use clap::ValueEnum;
use serde::Deserialize;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::{
    host::{self, Host, Process},
    udp::Behaviour,
};

#[derive(Clone, Debug, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Server {
    /// The greeting, and the name of the process.
    pub name: String,
    /// Where to listen. `[::]` takes IPv4 too.
    pub listen: SocketAddr,
    /// Listen with a backlog of one and never accept.
    #[arg(long)]
    #[serde(default)]
    pub stuck: bool,
    /// Attach a filter that does this with every packet.
    #[arg(long)]
    pub filter: Option<Filter>,
    /// Take what a TPROXY rule sends.
    #[arg(long)]
    #[serde(default)]
    pub transparent: bool,
    /// Serve UDP in place of TCP, in this way.
    #[arg(long)]
    pub udp: Option<Behaviour>,
    /// Seconds to wait before listening, as a server that is starting up.
    #[arg(long, default_value_t = 0)]
    #[serde(skip)]
    pub delay: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Filter {
    Accept,
    Drop,
}

impl Server {
    pub fn on_port(name: &str, port: u16) -> Self {
        let listen = (Ipv6Addr::UNSPECIFIED, port).into();
        Self { name: name.into(), listen, stuck: false, filter: None, transparent: false, udp: None, delay: 0 }
    }

    /// Starts the server as a process of `host`, and returns once it listens.
    pub fn start(&self, host: &Host) -> Result<Process> {
        let mut command = host::command(host::lab_binary()?)?;
        command.arg0(&self.name).args(["serve", &self.name, &self.listen.to_string()]);
        command.args(self.filter.map(|it| if it == Filter::Drop { "--filter=drop" } else { "--filter=accept" }));
        command.args(self.transparent.then_some("--transparent"));
        command.args(self.udp.and_then(|it| it.to_possible_value()).map(|it| format!("--udp={}", it.get_name())));
        let mut process = host.spawn(command.args(self.stuck.then_some("--stuck")))?;
        process.wait_for_stderr("listening")?;
        Ok(process)
    }

    /// The body of `lab serve`.
    pub fn serve(&self) -> Result<()> {
        rustix::thread::set_name(&CString::new(self.name.as_str())?)?;
        thread::sleep(Duration::from_secs(self.delay));
        if let Some(behaviour) = self.udp {
            return behaviour.serve(&self.name, self.listen);
        }
        let socket = Socket::new(Domain::for_address(self.listen), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if self.transparent {
            socket.set_ip_transparent_v4(true)?;
        }
        if let Some(filter) = self.filter {
            const RETURN: u16 = 6;
            let kept_bytes = if filter == Filter::Drop { 0 } else { u32::MAX };
            socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, kept_bytes)])?;
        }
        socket.bind(&self.listen.into())?;
        socket.listen(if self.stuck { 1 } else { 1024 })?;
        eprintln!("listening on {}", self.listen);
        if self.stuck {
            loop {
                thread::park();
            }
        }
        let greeting = format!("{}\n", self.name);
        for client in TcpListener::from(socket).incoming() {
            // A client that has already left is no reason to stop serving.
            let _ = client?.write_all(greeting.as_bytes());
        }
        Ok(())
    }
}

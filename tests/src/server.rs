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
use serde::Deserialize;
use socket2::{Domain, Socket, Type};

use crate::host::{self, Host, Process};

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
    /// Seconds to wait before listening, as a server that is starting up.
    #[arg(long, default_value_t = 0)]
    #[serde(skip)]
    pub delay: u64,
}

impl Server {
    pub fn on_port(name: &str, port: u16) -> Self {
        Self { name: name.into(), listen: (Ipv6Addr::UNSPECIFIED, port).into(), stuck: false, delay: 0 }
    }

    /// Starts the server as a process of `host`, and returns once it listens.
    pub fn start(&self, host: &Host) -> Result<Process> {
        let mut command = host::command(host::lab_binary()?)?;
        command.arg0(&self.name).args(["serve", &self.name, &self.listen.to_string()]);
        let mut process = host.spawn(command.args(self.stuck.then_some("--stuck")))?;
        process.wait_for_stderr("listening")?;
        Ok(process)
    }

    /// The body of `lab serve`.
    pub fn serve(&self) -> Result<()> {
        rustix::thread::set_name(&CString::new(self.name.as_str())?)?;
        thread::sleep(Duration::from_secs(self.delay));
        let socket = Socket::new(Domain::for_address(self.listen), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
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

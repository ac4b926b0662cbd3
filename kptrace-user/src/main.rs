#[cfg(any(target_env = "musl", test))]
mod musl;

fn main() -> std::process::ExitCode {
    #[cfg(target_env = "musl")]
    musl::return_freed_memory_at_once();
    kptrace::run()
}

fn main() -> std::process::ExitCode {
    kptrace::run()
}

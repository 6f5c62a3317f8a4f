fn main() -> std::process::ExitCode {
    nscell::__main()
}

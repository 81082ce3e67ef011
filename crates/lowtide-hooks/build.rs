//! Compiles the few functions that have to be C++.

const SOURCES: [&str; 2] = ["src/bypass.cpp", "src/retry.cpp"];

fn main() {
    SOURCES.iter().for_each(|path| println!("cargo::rerun-if-changed={path}"));
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        cc::Build::new().cpp(true).std("c++17").files(SOURCES).compile("stand_ins");
    }
}

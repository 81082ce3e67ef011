//! Compiles the one function that has to be C++.

fn main() {
    println!("cargo::rerun-if-changed=src/retry.cpp");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        cc::Build::new().cpp(true).std("c++17").file("src/retry.cpp").compile("retry");
    }
}

package interop;

/** Drives the official Java client. The same source compiles against 4.9 and 5. */
public final class Main {
    private Main() {
    }

    public static void main(String[] arguments) throws Exception {
        var driver = new Driver();
        Lookups.register(driver, Sends.register(driver));
        Consumers.register(driver);
        Admin.register(driver);
        driver.serve();
    }
}

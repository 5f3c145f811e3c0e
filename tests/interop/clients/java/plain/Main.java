package interop;

/** Drives the official Java client. The same source compiles against 4.9 and 5. */
public final class Main {
    private Main() {
    }

    public static void main(String[] arguments) throws Exception {
        var driver = new Driver();
        var producer = Sends.register(driver);
        Lookups.register(driver, producer);
        Consumers.register(driver, producer);
        Locks.register(driver, producer);
        Admin.register(driver);
        driver.serve();
    }
}

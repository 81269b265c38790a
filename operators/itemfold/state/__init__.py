"""Where sessions are kept between records."""
